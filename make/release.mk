VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' kmm/__init__.py)
CHART ?= kmm
NAMESPACE ?= kmm-operator-system
HELM ?= helm
PUSH_REGISTRY ?= $(REGISTRY)

.PHONY: install version

# make install REGISTRY=registry.example.com/platform; docs/install.md has the other variables.
#
# A node keeps an image whose tag it has pulled before, so each tag ends in the image's own ID.
install:
	$(if $(REGISTRY),,$(error Name a registry that your nodes can pull from: make install REGISTRY=...))
	$(if $(filter kmm kmm-hub,$(CHART)),,$(error CHART is kmm or kmm-hub))
	@# Without Helm, fail before the build and not after it.
	$(HELM) version --short
	$(MAKE) $(addprefix image-,$(CHART_IMAGES))
	@set -e; values=; \
	for image in $(CHART_IMAGES); do \
		built=$(IMAGE_PREFIX)$$image:$(IMAGE_TAG); \
		id=$$($(CONTAINER_TOOL) images --quiet $$built); \
		name=kmm-$$image:$(IMAGE_TAG)-$$(printf %.12s "$$id"); \
		$(CONTAINER_TOOL) tag $$built $(PUSH_REGISTRY:/=)/$$name; \
		$(CONTAINER_TOOL) push $(PUSH_FLAGS) $(PUSH_REGISTRY:/=)/$$name; \
		case $$image in manager) key=image;; *) key=$${image}Image;; esac; \
		values="$$values --set controller.$$key=$(REGISTRY:/=)/$$name"; \
	done; \
	$(HELM) upgrade --install $(CHART) charts/$(CHART) --namespace $(NAMESPACE) --create-namespace \
		--reset-then-reuse-values $$values $(HELM_FLAGS)

CHART_IMAGES = manager signer $(if $(filter kmm,$(CHART)),worker)

version:
	sed -Ei 's/^(version|appVersion): .*/\1: $(VERSION)/' charts/*/Chart.yaml
	sed -Ei 's|(localhost/kmm-[a-z]+):.*|\1:$(VERSION)|' charts/*/values.yaml
