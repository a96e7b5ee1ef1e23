"""`compare` on two torch.distributed ranks: python -m examples.decode_layer.ranks"""

import sys

from .compare import main

if __name__ == "__main__":
    main(["--ranks", "2", *sys.argv[1:]])
