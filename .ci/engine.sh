# What .ci/vllm and .ci/sglang share. The engines pin a CUDA build of torch and several GB of kernels, but
# their Python files need little. That goes in build/ENGINE, an environment on top of PYTHON's.
cd "$(dirname "$0")/.."
base=${1:-python}
engine=$(basename "$0")
python=$PWD/build/$engine/bin/python
"$base" -m venv --without-pip "build/$engine"
site() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }
echo "import site; site.addsitedir('$(site "$base")')" >"$(site "$python")/base.pth"
version() { "${2:-$python}" -c "from importlib.metadata import version; print(version('$1'))"; }
torch=$(version torch "$base")

# Plug-ins of pytest that PYTHON declares may be missing from the older packages that now come first.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HF_HUB_OFFLINE=1

# Installs a release, its requirements that are $needed in the versions that it asks for, and the $undeclared.
install() {
    local pip=("$python" -m pip install --quiet --no-compile --no-warn-conflicts) wanted
    "${pip[@]}" --no-deps --upgrade "$1"
    mapfile -t wanted < <("$python" - "$engine" "${needed[@]}" <<'END'
import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

for each in map(Requirement, requires(sys.argv[1])):
    each.extras = set()
    if each.name.replace("_", "-") in sys.argv[2:]:
        print(each)
END
    )
    "${pip[@]}" "torch==$torch" "${undeclared[@]}" "${wanted[@]}"
    echo "$engine $(version "$engine"), transformers $(version transformers), at $SECONDS s"
}
