"""Small frames of a MuJoCo scene, cheap enough to render in software at every step."""

import atexit
import copy
import os
import threading
import weakref
from functools import cache
from importlib import import_module
from typing import Any

import mujoco
import numpy as np
from PIL import Image

from t2da.suites.mujoco_common import preload_triton

SUPERSAMPLING = 2  # gives objects sub-pixel positions; in software it is cheaper than multisampling
MESH_GRID_SIZE, MAX_EXACT_FACES = 16, 1000
MAX_GEOMS = 1000

type Crop = tuple[float, float, float]  # left, top and side, as fractions of the camera's square image


class CameraRenderer:
    """Renders, on the thread that created it, any model with the meshes and textures of `model`."""

    def __init__(self, model: mujoco.MjModel, camera_name: str, size: int, crop: Crop) -> None:
        """The frames are `size` pixels square, and rotated by 180 degrees before `crop` applies."""
        model, side = copy.copy(model), size * SUPERSAMPLING
        simplify_meshes(model)
        quality = model.vis.quality
        quality.offsamples = quality.shadowsize = 0
        quality.numslices, quality.numstacks, quality.numquads = 12, 6, 1
        model.vis.global_.offwidth = model.vis.global_.offheight = side
        self._gl_context = _get_gl_context(threading.get_ident())
        self._gl_context.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        weakref.finalize(self, _free_context, self._gl_context, self._context).atexit = False
        self._scene, self._options = mujoco.MjvScene(model, MAX_GEOMS), mujoco.MjvOption()
        flags = mujoco.mjtRndFlag
        for effect in (flags.mjRND_SHADOW, flags.mjRND_REFLECTION, flags.mjRND_SKYBOX):
            self._scene.flags[effect] = False
        self._camera = mujoco.MjvCamera()
        self._camera.type, self._camera.fixedcamid = (
            mujoco.mjtCamera.mjCAMERA_FIXED,
            model.cam(camera_name).id,
        )
        self._viewport, self._crop = mujoco.MjrRect(0, 0, side, side), crop
        self._pixels = np.empty((side, side, 3), np.uint8)

    def render_frame(self, model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
        """(size, size, 3) uint8."""
        mujoco.mjv_updateScene(
            model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        left, top, side = self._crop
        for eye in self._scene.camera:
            height = eye.frustum_top - eye.frustum_bottom
            eye.frustum_center = (0.5 - left - side / 2) * height
            eye.frustum_bottom += top * height
            eye.frustum_top = eye.frustum_bottom + side * height
        self._gl_context.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(self._pixels, None, self._viewport, self._context)
        # OpenGL's rows run from the bottom, so mirroring the columns completes the rotation.
        return np.asarray(Image.fromarray(self._pixels).reduce(SUPERSAMPLING))[:, ::-1].copy()


def simplify_meshes(model: mujoco.MjModel) -> None:
    """Vertex clustering, in place: merge the vertices in each grid cell, and drop the degenerate faces."""
    for mesh in np.flatnonzero(model.mesh_facenum > MAX_EXACT_FACES):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        cells = np.round(vertices * MESH_GRID_SIZE / np.ptp(vertices, axis=0).max())
        _, representatives, clusters = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        start = model.mesh_faceadr[mesh]
        faces = model.mesh_face[start:][: model.mesh_facenum[mesh]]
        faces[:] = representatives[clusters][faces]
        kept = start + np.flatnonzero((faces != np.roll(faces, 1, axis=1)).all(1))
        for array in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            array[start : start + len(kept)] = array[kept]
        model.mesh_facenum[mesh] = len(kept)


@cache
def _get_gl_context(thread_id: int) -> Any:
    """One for each thread. `mujoco.GLContext` would have the backend of the time that MuJoCo was imported."""
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's rasterizer threads only slow small frames down
    backend = os.environ["MUJOCO_GL"].lower()
    preload_triton()
    context = import_module(f"mujoco.{backend if backend in ('egl', 'osmesa') else 'glfw'}").GLContext(1, 1)
    atexit.register(context.free)  # its destructor fails once the modules are unloaded
    return context


def _free_context(gl_context: Any, context: mujoco.MjrContext) -> None:
    """MuJoCo deletes its objects in the current OpenGL context, whichever that is."""
    gl_context.make_current()
    context.free()
