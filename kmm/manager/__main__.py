import os

from kmm.manager.main import main

# An orderly exit of the interpreter can abort while a watch's thread is logging.
os._exit(main())
