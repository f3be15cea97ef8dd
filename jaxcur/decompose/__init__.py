"""The drivers, which join a selector to a core, and their results."""
