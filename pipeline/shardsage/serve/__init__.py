"""Answers from a published run and its model: neighbours, top-k lists, and new nodes' vectors."""
