"""The kernel under test. It takes the inputs by name, and fills `out` or returns a tensor."""


def run(out, x):
    raise NotImplementedError
