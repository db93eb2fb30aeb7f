"""convert-to-quant's plain int8_convrot on the CPU: SOURCE TARGET."""

import sys

from convert_to_quant.convert_to_quant import main

if __name__ == "__main__":
    source, target = sys.argv[1:]
    options = "--int8 --scaling_mode row --convrot --simple --comfy_quant --device cpu"
    sys.argv = ["ctq", "-i", source, "-o", target, *options.split()]
    main()
