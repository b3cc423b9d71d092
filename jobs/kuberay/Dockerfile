# From the repository's root: docker build -f jobs/kuberay/Dockerfile -t YOUR_IMAGE .
FROM rayproject/ray:2.61.0-py314
WORKDIR /home/ray/shardsage
COPY --chown=ray requirements.lock .
RUN pip install --no-cache-dir -r requirements.lock
COPY --chown=ray pyproject.toml README.md LICENSE ./
COPY --chown=ray pipeline pipeline
COPY --chown=ray jobs jobs
RUN pip install --no-cache-dir --no-deps . && python -m shardsage.install_dgl
