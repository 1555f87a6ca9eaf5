"""Passes, and the means to order and write them."""

from gq.passes.manager import FunctionPass, ModulePass, Pass, PassContext, PassInfo, Sequential
from gq.passes.standard import *
