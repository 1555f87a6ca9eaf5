"""An int8 inference compiler and runtime."""
