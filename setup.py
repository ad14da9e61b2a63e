"""The C kernel is optional: without a compiler the install succeeds on its NumPy twin."""

from setuptools import Extension, setup

kernel = Extension(
    "chunkwright.codecs._kernel",
    sources=["src/chunkwright/codecs/_kernel.c"],
    depends=["src/chunkwright/codecs/_copy.h", "src/chunkwright/codecs/_transpose.h"],
    extra_compile_args=["-O3"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
