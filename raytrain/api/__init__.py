"""The verbs that the command line and Python share. Import them from `raytrain`."""
