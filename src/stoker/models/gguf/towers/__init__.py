"""The vision towers that an mmproj file may hold, with a file for each kind."""
