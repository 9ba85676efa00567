"""From a tensor that differs to an operator case, and from that case to the device that errs.

Each step is a generator of requests to an `OperatorTester` beside each device, and does no I/O of its own.
"""
