import sys

from fp8comm import _bench, _doctor

if __name__ == "__main__":
    sys.exit(_bench.main(sys.argv[2:]) if sys.argv[1:2] == ["bench"] else _doctor.main())
