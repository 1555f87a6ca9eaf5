"""Reading and writing models and datasets."""
