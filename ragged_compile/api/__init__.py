"""The functions and classes that `ragged_compile` exports, apart from the debugging tools in `debug`."""
