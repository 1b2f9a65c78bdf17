"""A `cached_property` without a lock."""

import functools
from typing import TYPE_CHECKING, TypeVar

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):
    """A lock-free `functools.cached_property`. Racing threads may each compute the value, but all get the first.

    Python 3.11's version has one lock for all instances, on which threads would queue or deadlock.
    """

    if not TYPE_CHECKING:  # Type checkers use the base class's overloads, which give the property its type.

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
