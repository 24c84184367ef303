"""What every layer shares: options, remarks, counters, the running call and stand-ins."""
