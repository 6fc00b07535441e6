"""The frameworks and servers that poolserve is compared with."""
