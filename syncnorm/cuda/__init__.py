"""The only code that knows CuPy: compiler, launch plans, and a launcher per operation. Private."""
