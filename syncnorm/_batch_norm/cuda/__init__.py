"""Batch norm on a GPU: its launches and their tilings."""
