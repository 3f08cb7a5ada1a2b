"""Every use of torch's private names. No other folder has one."""
