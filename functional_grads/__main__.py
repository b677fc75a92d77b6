"""`python -m functional_grads` solves five problems, and checks each answer by plain autograd."""

import sys

from .demo import main

if __name__ == "__main__":
    sys.exit(main())
