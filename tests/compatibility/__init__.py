"""Wavo's two promises: a program that follows the last release's manual keeps working, and what users stored opens.

These tests stand for users' programs and files, which do not change when wavo does: add to them, but never edit them
to make today's code pass.
"""
