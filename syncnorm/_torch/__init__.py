"""Every use of torch's private names. No other folder has one.

Each module says what happens if one goes. Those read through `private` are tried first, and have a
stand-in. tests/torch looks for all others, on the oldest and the newest torch.
"""
