"""The only code that knows CuPy. Private."""
