from mxarray.primitives.backends.reference import BACKEND as BACKEND
