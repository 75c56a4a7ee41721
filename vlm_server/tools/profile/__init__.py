"""Captures one phase of serving, and says where its time goes."""
