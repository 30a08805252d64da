"""Works out how much memory a worker needs, without allocating the model."""
