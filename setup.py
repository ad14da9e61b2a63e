"""The C is optional: without a compiler the install succeeds on its twins in Python."""

from setuptools import Extension, setup


def extension(name, *headers):
    return Extension(
        f"chunkwright.codecs.{name}",
        sources=[f"src/chunkwright/codecs/{name}.c"],
        depends=[f"src/chunkwright/codecs/{header}" for header in headers],
        extra_compile_args=["-O3"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[extension("_kernel", "_copy.h", "_transpose.h"), extension("_loops")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
