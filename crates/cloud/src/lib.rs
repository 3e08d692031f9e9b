//! The cloud controller and the load balancer.
