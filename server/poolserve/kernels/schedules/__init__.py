"""Schedules: the order in which windows are computed. Each takes any reduction."""
