"""The load tester. It depends only on the client, and verifies outputs with a NumPy reference."""
