import sys

from fp8comm._doctor import main

if __name__ == "__main__":
    sys.exit(main())
