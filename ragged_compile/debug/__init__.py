"""Private. The tools that show what the compiler did."""
