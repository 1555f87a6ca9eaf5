"""Wrappers that give gq's objects the interfaces of TVM's."""

from gq.contrib import graph_executor
