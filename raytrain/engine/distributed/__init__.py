"""Communication between ranks: collectives, the gradient sync and optimizer sharding."""
