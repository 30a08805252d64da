"""One file for each model. A model is registered by its settings, in `raytrain.config.models`."""
