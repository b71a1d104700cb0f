PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-cluster test-gpu lint bench

install: .venv/installed

run: install
	$(BIN)/clozeline run

test: .venv/gensim
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

# These need root, and the programs that .ci/run puts in .tools.
test-cluster: install
	$(BIN)/pytest -q tests/infra tests/cluster

# The stages' tests again with every worker on a GPU, and the GPU's own.
test-gpu: .venv/gensim
	TEST_ON_GPU=1 $(BIN)/pytest -q --numprocesses auto $$(grep -rlE 'GlooWorkers|tests.training' tests/stages --include='test_*') tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench CORPUS='enwiki/*/wiki_*' [CASES='bert shards']
bench: .venv/gensim
	$(BIN)/python -m benchmarks '$(CORPUS)' $(CASES)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[demo,dev]'
	touch $@

# A reference for the tests. It has no wheel for Python 3.14, where the C that it ships fails, so Cython writes that anew.
# The source of its edit distances is missing from the release, and nothing here uses them.
.venv/gensim: .venv/installed
	rm -rf .venv/sources
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --no-binary gensim --dest .venv/sources gensim
	tar --extract --file .venv/sources/gensim-*.tar.gz --directory .venv/sources --exclude '*.c' --exclude '*.cpp'
	cd .venv/sources/gensim-*/ && echo 'FastSS = editdist = None' > gensim/similarities/fastss.pyx
	$(BIN)/pip install --quiet --constraint constraints.txt .venv/sources/gensim-*/
	touch $@
