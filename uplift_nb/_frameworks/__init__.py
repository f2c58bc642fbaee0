"""One adapter for each framework. Only this package imports a framework, or patches one."""
