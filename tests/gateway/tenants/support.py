from pdrouter.config.settings import TenantSettings


def tenant(name, **settings):
    """Its key is its name."""
    return TenantSettings(name, [name], **settings)


def key(name):
    return {"x-api-key": name}
