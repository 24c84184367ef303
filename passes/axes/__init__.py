"""The analysis that finds in which axes each tensor keeps its sequences and its columns."""
