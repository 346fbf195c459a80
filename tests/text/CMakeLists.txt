# The programs that the Python tests in this folder drive.
