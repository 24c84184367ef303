"""What every pass uses: reading and inserting nodes, and the interface of a mixer."""
