"""Pure values and their validation: errors, dtypes, descriptors and window geometry."""
