"""Private. Defines the functions and classes that `ragged_compile` exports."""
