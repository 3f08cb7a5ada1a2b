"""The layer norm on a GPU: its launches and their tilings."""
