"""Private. What every layer shares: options, remarks, counters and stand-ins."""
