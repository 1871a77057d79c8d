import sys

from kmm.worker.main import main

sys.exit(main(sys.argv[1:]))
