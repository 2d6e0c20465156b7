"""Runs batches: files of requests that run in the background and survive restarts.

Each line of a file is dispatched as an ordinary request.
"""
