"""The tools that show and check what the compiler did: `explain`, `verify`, and reports as text, HTML and JSON."""
