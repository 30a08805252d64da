"""The functions that the command line and Python share. Import them from `raytrain`."""
