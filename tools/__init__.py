"""The scripts behind `make wheel`, `make matrix`, `make test-install` and `make reference`."""
