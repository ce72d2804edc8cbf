// The API page: Swagger UI, loaded from the service's static files rather than a CDN.

import { h } from "./dom.js";

const renderDocs = () => window.SwaggerUIBundle({ url: "/openapi.json", dom_id: "#page", validatorUrl: null });
document.head.append(h("script", { src: "/static/swagger/swagger-ui-bundle.js", onload: renderDocs }));
