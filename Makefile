# Every target installs what it needs into .venv and .tools, at the versions in constraints.txt.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
# tests/conftest.py puts the longest tests first, and xdist must keep that order.
PYTEST := $(BIN)/pytest --no-loadscope-reorder
LINKS := $(addprefix stepsafe/,deployments flows storage tasks)
CLUSTER_TOOLS := $(addprefix .tools/,minio/bin/minio azurite/node_modules kubernetes/bin/kube-apiserver slurm/usr/bin/sbatch)

.PHONY: demo test test-quick test-slow test-oldest test-clusters lint format benchmark s3-server constraints

demo: .venv/has-base  ## generate, get killed, resume, and compare with plain diffusers
	$(BIN)/python examples/demo.py

test: .venv/has-dev s3-server  ## all but the slow tests
	$(PYTEST) -n $(WORKERS) --dist loadfile

test-quick: .venv/has-dev s3-server  ## for daily work: no sweeps, and nothing that starts the command or a Prefect server
	$(PYTEST) -n $(WORKERS) --dist loadfile -m "not slow and not e2e and not sweep"

test-slow: .venv/has-dev s3-server  ## soaks, and recovery at the real time windows
	@# One more worker, because some of these only wait. With no groups, loadgroup deals the tests out one by one.
	$(PYTEST) -n $$(($(WORKERS) + 1)) --dist loadgroup -m "slow and not timed"
	$(PYTEST) -m timed --capture=tee-sys

test-oldest: .venv/has-dev .tools/oldest/has-frameworks  ## programs, in an environment of the oldest versions that docs/programs.md names
	STEPSAFE_TESTS_PYTHON="$(CURDIR)/.tools/oldest/bin/python" $(PYTEST) -n $(WORKERS) -m "" \
		tests/tasks/programs/test_frameworks.py tests/tasks/programs/test_loops.py

.tools/oldest/has-frameworks:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.10 'pytorch=2.6.*=cpu*' numpy=1.26 pip
	$(@D)/bin/pip install --quiet transformers==4.54.1 'lightning==2.4.*' accelerate==1.6.0
	touch $@

test-clusters: .venv/has-clusters $(CLUSTER_TOOLS)  ## Kubernetes, Slurm and the clouds' stores, on loopback
	@command -v fusermount3 >/dev/null || { echo "The test of a mounted bucket needs fusermount3: apt-get install fuse3"; exit 1; }
	STEPSAFE_TESTS_CLUSTERS=1 $(PYTEST) tests/clusters tests/storage/backends/test_conformance.py

.tools/minio/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/minio" --channel conda-forge minio-server rclone

.tools/azurite/node_modules:
	mkdir -p $(@D) && cd $(@D) && echo {} > package.json && npm install --silent --no-audit --no-fund azurite@3.35.0

.tools/kubernetes/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/kubernetes" --channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 etcd

# Debian 12's packages, unpacked and not installed, so that no service starts.
.tools/slurm/usr/bin/sbatch:
	mkdir -p .tools/slurm && cd .tools/slurm \
		&& apt-get download -qq libhwloc15 liblua5.1-0 libmunge2 munge slurm-client slurm-wlm slurm-wlm-basic-plugins slurmctld slurmd \
		&& for package in *.deb; do dpkg -x $$package . && rm $$package; done

lint: .venv/has-dev | $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: .venv/has-benchmarks s3-server
	$(BIN)/python -m benchmarks.checkpoints --chart docs/images/checkpoints.png

s3-server:
	@if [ -x .tools/seaweedfs/bin/weed ] || command -v weed >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/seaweedfs" --channel conda-forge seaweedfs; \
	else echo "The S3 tests will be skipped. To run them, install micromamba, or put SeaweedFS's weed on PATH."; fi

constraints:
	{ head -1 constraints.txt; $(BIN)/pip freeze --all --exclude pip --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "stepsafe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".$(if $(filter base,$*),,[$*])"
	@# On every core, where pip would use one. Some packages ship files that do not compile.
	@$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib $(notdir $(LINKS)) stepsafe/cli || true
	touch $@

# The static checks read the four folders through these. An archive of the repository may have dropped them.
$(LINKS):
	ln -s ../$(notdir $@) $@
